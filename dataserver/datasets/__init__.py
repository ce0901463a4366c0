"""What a record is: how entries of sources become fields."""
