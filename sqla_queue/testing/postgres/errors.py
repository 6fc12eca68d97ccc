class PostgresUnavailable(RuntimeError):
    """No throwaway PostgreSQL could be provided. The message names the cause and the fix."""
