"""The search for the deployment that serves the most under a target."""
