"""From file to file, for Python and the command line alike."""
