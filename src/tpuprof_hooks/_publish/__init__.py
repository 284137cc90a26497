"""From a finished recording to its files, lines, spans and reply, off the training thread."""
