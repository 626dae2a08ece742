"""Reading MoE layers from checkpoints: `plan` goes by headers, and `reading` by values."""
