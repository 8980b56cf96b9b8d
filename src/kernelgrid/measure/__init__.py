"""One cell to raw samples and error statistics. An edit here measures every cell again."""
