"""What users see: magics, widgets, the sidebar's server and the command. The views are shared by all of them."""
