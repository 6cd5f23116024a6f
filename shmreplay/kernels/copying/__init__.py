"""The loops that move bytes between the block and a batch. They know no protocol."""
