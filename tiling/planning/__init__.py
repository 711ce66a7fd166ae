"""From a request, a machine and the free memory to a plan. Nothing here touches a tensor."""
