"""Describes, prepares and runs whole MoE layers."""
