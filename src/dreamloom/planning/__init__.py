"""Acting without a policy, by searching the world model."""
