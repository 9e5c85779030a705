"""Files that are written atomically, and that replace only what the package itself wrote."""
