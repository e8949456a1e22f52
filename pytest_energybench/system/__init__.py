"""What the plugin needs of the machine and the interpreter: clocks, CUDA, git, files and child processes."""
