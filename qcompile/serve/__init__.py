"""The scheduler, and OpenAI's API over it. Only the HTTP modules need the extra `qcompile[serve]`."""
