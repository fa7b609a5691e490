"""Starting the processes of a run on several devices, connecting them, and ending them."""
