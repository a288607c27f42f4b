"""Everything that plugs into another library."""
