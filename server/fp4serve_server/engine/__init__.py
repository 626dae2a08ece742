"""The engine schedules validated requests, merges them into batches and runs those on a device."""
