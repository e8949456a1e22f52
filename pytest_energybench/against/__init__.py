"""The other side of `--energybench-against`: its checkout, its process, and the turns that a test takes with it."""
