"""Where the joules of torch work go: its operators are recorded, and each distinct one is replayed."""
