"""What `Runner` and the PostgreSQL adapter share: attempts, contexts, clients and handles."""
