"""Controllers that do not depend on the terminal: in the background, on another host, in a job."""
