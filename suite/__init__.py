"""What is measured, and how. Nothing here imports a framework.

Workers load the modules in this folder, and records/, graph/, spec/, training/ and measure/, so those need
only NumPy. data/, loading/, stats/ and storage/ are the parent's.
"""
