"""The records that every stage of a call shares."""
