"""Operations. Each holds weights and no state, and works on channels-last blocks [T, H, W, C]."""
