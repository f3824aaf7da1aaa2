"""SQL for the tables that consumers own."""
