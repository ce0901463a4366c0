"""From a schedule's steps to batches in host memory."""
