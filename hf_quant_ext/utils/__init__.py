"""What every other folder may need. Nothing here knows a method, a format or a layer."""
