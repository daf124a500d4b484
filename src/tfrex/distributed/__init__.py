"""What the adapters for Ray and Spark share: one planner, and one commit protocol."""
