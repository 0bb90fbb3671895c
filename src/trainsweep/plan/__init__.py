"""What to run: settings, scenarios and cases. Plain data, without torch or pandas."""
