"""The results for people to read: the terminal table, the figures and the HTML page."""
