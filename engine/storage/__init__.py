"""An open run, with its reader, its copy writer and its journal."""
