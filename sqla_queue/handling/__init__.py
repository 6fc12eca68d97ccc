"""Running one job: its handler, its context and its outcome. No loops and no threads."""
