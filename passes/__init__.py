"""The passes, one to a file, and the channel-space analysis that they share."""
