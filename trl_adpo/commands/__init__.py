"""One module a command, with its `KINDS` of settings and `run(arguments)`. Each is imported only when it is used."""
