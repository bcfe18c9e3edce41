"""The whole product on synthetic scans."""
