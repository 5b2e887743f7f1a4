"""Representation alignment: REPA (Yu et al.) and iREPA (Singh et al.)."""
