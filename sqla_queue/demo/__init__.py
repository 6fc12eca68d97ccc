"""`sqla-queue demo`: the example shop at work, on a throwaway PostgreSQL."""
