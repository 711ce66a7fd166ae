"""Operations: what each layer computes, as plain data. They work on channels-last blocks [T, H, W, C]."""
