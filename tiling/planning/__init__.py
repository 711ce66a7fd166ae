"""Making a plan from a request, a machine and the free memory. Nothing here touches a tensor."""
