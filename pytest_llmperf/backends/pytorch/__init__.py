"""What the engines that run on torch share. Only devices.py may be imported before torch is."""
