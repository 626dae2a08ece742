"""Whole MoE layers: what they are, how they are made resident, and how a call runs."""
