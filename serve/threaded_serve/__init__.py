"""The command line and the HTTP server: ordinary hosts on threaded_engine's public API."""
