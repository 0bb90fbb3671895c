"""Users' own programs: the start-up hook that runs in them, and `watch`. No torch."""
