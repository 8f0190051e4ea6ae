"""What models and servers have left on the disk, for `leadout cache`. Nothing imports torch."""
