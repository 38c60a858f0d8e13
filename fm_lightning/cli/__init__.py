"""The command line. It parses options, calls the library and prints."""
