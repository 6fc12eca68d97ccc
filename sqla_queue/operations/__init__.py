"""Operations run statements on a Session or a Connection. They never commit."""
