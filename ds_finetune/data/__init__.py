"""From the user's files to the rows of each update."""
