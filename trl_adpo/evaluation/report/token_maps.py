"""Where an attack moved a picture's tokens: their clusters on the patch grid, and their t-SNE."""

import torch
from torch import Tensor

from ...attacks.tokens import cluster
from ...files import Json
from ...models import AnsweringModel

_MOST_POINTS = 256  # of each picture; t-SNE is slow on more


@torch.no_grad()
def map_tokens(vlm: AnsweringModel, clean: Tensor, attacked: Tensor) -> Json:
    """Both pictures' tokens are assigned to the clean picture's clusters."""
    from sklearn.manifold import TSNE

    grids = [vlm.token_grid(picture).float().cpu().nan_to_num() for picture in (clean, attacked)]
    tokens = [grid.flatten(0, 1) for grid in grids]
    centres = cluster(tokens[0])[1]
    shown = torch.randperm(len(tokens[0]), generator=torch.Generator().manual_seed(0))[:_MOST_POINTS]
    points = torch.cat([each[shown] for each in tokens]).numpy()
    embedding = TSNE(perplexity=min(30, len(points) / 4), init="random", max_iter=500, random_state=0)
    return {
        "clusters": [torch.cdist(each, centres).argmin(1).view(grids[0].shape[:2]).tolist() for each in tokens],
        "tsne": embedding.fit_transform(points).astype(float).round(2).reshape(2, -1, 2).tolist(),
    }
