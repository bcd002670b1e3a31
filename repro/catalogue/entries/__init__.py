"""One folder for each ``Topic``, and in it one file for each bug, whose ``BUG`` the catalogue finds by itself."""
