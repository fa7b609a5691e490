"""The bilateral grid."""
