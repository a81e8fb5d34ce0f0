"""What a server needs: the session, CUDA and the native library."""
