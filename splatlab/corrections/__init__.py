"""What training learns about the photos beside the scene: their colours and their poses."""
