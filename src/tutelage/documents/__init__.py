"""Users' documents: read into passages, searched, and put before a question."""
