"""What is wrong with a checkpoint and its drafter, in this engine or another."""
