"""`muster exec`: one shell command on many hosts, which need only a shell."""
