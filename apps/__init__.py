"""Scientific programs built on ozaki's public interface."""
